from gerund_daemon.main import main

main()
