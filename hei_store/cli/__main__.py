from hei_store.cli.app import main

main()
