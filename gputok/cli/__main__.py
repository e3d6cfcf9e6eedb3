from gputok.cli import main

raise SystemExit(main())
