FROM localhost/turnhost-test-debian
COPY greeter /usr/local/bin/
