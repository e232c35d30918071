import sys

from tabsdata_lab.cli import main

sys.exit(main())
