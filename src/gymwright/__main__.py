from gymwright.cli import main

main()
