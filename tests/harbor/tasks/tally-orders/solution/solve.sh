#!/usr/bin/env bash
awk -F, -v region="$REGION" -v column="$COLUMN" -v unit="$CURRENCY" \
    '$1 == region { sum += $column } END { print sum, unit }' orders.csv >total.txt
