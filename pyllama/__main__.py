from pyllama.cli.main import main

raise SystemExit(main())
