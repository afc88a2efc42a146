from afterpod.cli.main import main

main()
