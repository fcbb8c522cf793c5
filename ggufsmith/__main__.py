from ggufsmith.cli import main

main()
