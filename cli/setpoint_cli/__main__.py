from setpoint_cli.main import main

if __name__ == "__main__":  # a search worker imports this again
    main()
