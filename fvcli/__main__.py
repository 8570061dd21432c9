from fvcli.cli.main import main

main()
