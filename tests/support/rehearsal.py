"""A pytest plugin that keeps only the emulator's twin of each test marked `gpu`."""


def pytest_collection_modifyitems(config, items):
    twins = {
        item.nodeid.replace("cuda", "emulator") for item in items if item.get_closest_marker("gpu")
    }
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in twins])
    items[:] = [item for item in items if item.nodeid in twins]
