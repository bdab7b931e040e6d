from fleetx.cli import main

raise SystemExit(main())
