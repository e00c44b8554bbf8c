services:
  main:
    build:
      network: none
    network_mode: none
    pull_policy: never
