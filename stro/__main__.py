from stro.cli.main import main

main()
