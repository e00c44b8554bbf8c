#!/usr/bin/env bash
nohup greeter 7070 >/var/log/greeter.log 2>&1 &
until (echo probe >/dev/tcp/127.0.0.1/7070) 2>/dev/null; do sleep 0.1; done
