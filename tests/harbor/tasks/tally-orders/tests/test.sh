#!/usr/bin/env bash
if [[ $(cat total.txt) == "$EXPECTED" && $(stat -c %U total.txt) == clerk && $(id -un) == root ]]; then
    echo 1
else
    echo 0
fi >/logs/verifier/reward.txt
