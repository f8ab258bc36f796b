# FORETYPE_CA_BUNDLE=/path/to/bundle.pem docker compose -f docker-compose.yml -f deploy/compose/private-ca.yml up
#
# For a network whose package index or model hub has a certificate from its own authority. The bundle takes the place of
# the system's, while the images are built and while they run. It is kept in no layer.

x-builds: &builds
  build: {secrets: [ca-bundle]}

x-downloads: &downloads
  <<: *builds
  secrets: [ca-bundle]
  environment: {SSL_CERT_FILE: /run/secrets/ca-bundle}

services:
  gateway: *downloads
  scheduler: *builds
  prefill-worker: *downloads
  decode-worker: *downloads

secrets:
  ca-bundle: {file: "${FORETYPE_CA_BUNDLE:?name a PEM file of trusted certificates}"}
