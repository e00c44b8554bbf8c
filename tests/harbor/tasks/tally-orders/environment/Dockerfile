FROM localhost/turnhost-test-debian
RUN useradd --create-home clerk && install -d -o clerk /srv/shop
COPY orders.csv /srv/shop/
ENV CURRENCY=EUR
WORKDIR /opt
