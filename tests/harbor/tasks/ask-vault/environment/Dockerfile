FROM localhost/turnhost-test-debian
COPY entrypoint /
WORKDIR /app
ENTRYPOINT ["/entrypoint"]
