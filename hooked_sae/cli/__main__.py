import sys

from hooked_sae.cli import main

sys.exit(main())
