# An image that runs `gectl serve`; see docs/containers.md.
FROM python:3.11-slim AS build
COPY . /src
RUN python -m venv /opt/gerund \
    && /opt/gerund/bin/pip install --no-cache-dir -c /src/requirements/pins.txt '/src[grpc]'

FROM python:3.11-slim
COPY --from=build /opt/gerund /opt/gerund
# An address that other hosts can reach needs a token.
RUN mkdir /etc/gerund \
    && printf '[http]\ninfer_token_file = "/run/secrets/gerund-token"\n' >/etc/gerund/gerund.toml
ENV PATH=/opt/gerund/bin:$PATH CONFIGURATION_DIRECTORY=/etc/gerund
# Any user will do. It needs no home, and writes only to /tmp.
USER 65532:65532
EXPOSE 8000 8001
ENTRYPOINT ["gectl", "serve", "--http", "0.0.0.0:8000", "--grpc", "0.0.0.0:8001"]
