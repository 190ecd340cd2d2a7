# Long-lived workers on this machine.
backend: local
workers: null # one for each GPU or, without any, for each core
