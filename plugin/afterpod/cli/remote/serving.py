"""`kubectl afterpod` runs this module in the pod by name, in every release, so it cannot move."""

from afterpod.remote.exec_server import main

main()
