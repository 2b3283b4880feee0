from pymmperf.cli import main

raise SystemExit(main())
