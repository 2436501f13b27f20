# shellcheck shell=bash disable=SC2034,SC2154 # Variables are shared with scripts/brokers.
# A private CA with one server and one client certificate, for all instances.

# certificate FILE COMMON_NAME EXTENSION...
certificate() {
  local file=$1 subject=/CN=$2 signer=(-CA ca.pem -CAkey ca.key -CAcreateserial)
  shift 2
  [[ $file != ca ]] || signer=(-signkey ca.key)
  openssl genpkey -algorithm RSA -pkeyopt rsa_keygen_bits:2048 -out "$file.key"
  openssl req -new -key "$file.key" -subj "$subject" -out "$file.csr"
  openssl x509 -req -in "$file.csr" "${signer[@]}" -days 3650 -sha256 \
    -extfile <(printf '%s\n' subjectKeyIdentifier=hash "$@") -out "$file.pem"
  rm "$file.csr"
}

make_certificates() (
  lock tls
  [[ ! -d $tls ]] || exit 0
  need openssl openssl
  rm -rf "$tls.new"
  mkdir "$tls.new"
  cd "$tls.new" || exit
  exec 3>&2 2>openssl.log
  trap 'cat openssl.log >&3' EXIT

  local leaf=(basicConstraints=CA:FALSE authorityKeyIdentifier=keyid
    'keyUsage=critical,digitalSignature,keyEncipherment')
  certificate ca "onceq test CA" basicConstraints=critical,CA:TRUE keyUsage=critical,keyCertSign,cRLSign
  certificate server localhost "${leaf[@]}" extendedKeyUsage=serverAuth \
    subjectAltName=DNS:localhost,IP:127.0.0.1
  # RabbitMQ's EXTERNAL mechanism logs in as the user in the common name.
  certificate client guest "${leaf[@]}" extendedKeyUsage=clientAuth
  openssl pkcs12 -export -in client.pem -inkey client.key -certfile ca.pem \
    -passout pass:onceq -out client.p12
  # Kafka wants the key and the certificate in one file.
  (umask 077 && cat server.key server.pem >server-keystore.pem)

  trap - EXIT
  rm openssl.log
  mv "$tls.new" "$tls"
)
