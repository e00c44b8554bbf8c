#!/usr/bin/env bash
cat </dev/tcp/127.0.0.1/6060 >password.txt
