from hybridload.cli import main

main()
