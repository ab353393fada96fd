from cm.cli.main import main

main()
