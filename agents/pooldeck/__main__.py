from pooldeck.cli.main import main

main()
