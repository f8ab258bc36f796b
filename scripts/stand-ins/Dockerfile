# Each stage has the user, the paths and the default command of the official image that it stands in for.

FROM stand-in.invalid/debian:trixie AS python
COPY local /usr/local
# Trust the system's certificates, as Debian's OpenSSL does.
RUN ln -sf /etc/ssl/certs/ca-certificates.crt /usr/local/ssl/cacert.pem
ENV LANG=C.UTF-8
CMD ["python3"]

# Alpine's shell and tools are BusyBox, which accepts fewer options than Debian's.
FROM stand-in.invalid/debian:trixie AS busybox
RUN apt-get update && apt-get install -y --no-install-recommends busybox && rm -rf /var/lib/apt/lists/* \
    && mkdir /busybox && busybox --install -s /busybox && ln -sf /usr/bin/busybox /usr/bin/sh
ENV PATH=/usr/local/sbin:/usr/local/bin:/busybox

FROM busybox AS redis
COPY local /usr/local
RUN /usr/sbin/groupadd --gid 1000 redis && /usr/sbin/useradd --uid 999 --gid redis --system redis \
    && mkdir /data && chown redis:redis /data
VOLUME /data
WORKDIR /data
EXPOSE 6379
CMD ["redis-server"]

FROM busybox AS haproxy
RUN export PATH=/usr/sbin:/usr/bin && apt-get update && apt-get install -y --no-install-recommends haproxy \
    && rm -rf /var/lib/apt/lists/* && ln -s /usr/sbin/haproxy /usr/local/sbin/
STOPSIGNAL SIGUSR1
USER haproxy
CMD ["haproxy", "-W", "-db", "-f", "/usr/local/etc/haproxy/haproxy.cfg"]

FROM busybox AS prometheus
RUN export PATH=/usr/sbin:/usr/bin && apt-get update && apt-get install -y --no-install-recommends prometheus \
    && rm -rf /var/lib/apt/lists/* && install -d -o nobody /prometheus
USER nobody
VOLUME /prometheus
ENTRYPOINT ["/usr/bin/prometheus"]
CMD ["--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/prometheus"]
