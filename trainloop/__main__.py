from trainloop.cli import main

raise SystemExit(main())
