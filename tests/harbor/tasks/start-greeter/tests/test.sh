#!/usr/bin/env bash
answer=$(exec 3<>/dev/tcp/127.0.0.1/7070 && echo Ada >&3 && cat <&3)
if [[ $answer == "Hello, Ada" && $PWD == / ]]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
