"""From a pattern's tree to two small transducers. docs/patterns.md explains the method."""
