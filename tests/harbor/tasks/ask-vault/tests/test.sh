#!/usr/bin/env bash
password=$(cat </dev/tcp/127.0.0.1/6060)
reward=0
[[ -n $password && $(cat password.txt) == "$password" ]] && reward=1
# The instruction does not ask for this, so the solution does not earn it.
private=0
[[ $(stat -c %a password.txt) == 600 ]] && private=1
echo "{\"reward\": $reward, \"private\": $private}" >/logs/verifier/reward.json
