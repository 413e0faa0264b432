from gerund_client.cli.main import main

main()
