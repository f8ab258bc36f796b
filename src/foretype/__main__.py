from foretype.cli.main import main

main()
