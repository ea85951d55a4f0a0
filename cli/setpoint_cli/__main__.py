from setpoint_cli.main import main

main()
