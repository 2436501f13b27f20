# shellcheck shell=bash disable=SC2034,SC2154 # Variables are shared with scripts/brokers.
# RabbitMQ with the management plugin.

rabbit_pin=4.2.5
rabbit_port=$((5672 + port_shift))
rabbit_tls_port=$((5671 + port_shift))
rabbit_http_port=$((15672 + port_shift))
rabbit_dist_port=$((25672 + port_shift))
# Not epmd's usual 4369, which any other Erlang program may hold.
rabbit_epmd_port=$((14369 + port_shift))
ports[rabbit]="$rabbit_port $rabbit_tls_port $rabbit_http_port $rabbit_dist_port $rabbit_epmd_port"

rabbit_install() {
  if ! command -v rabbitmq-server >/dev/null; then
    conda_install "$programs/rabbitmq-server-$rabbit_pin" "rabbitmq-server=$rabbit_pin"
    PATH=$programs/rabbitmq-server-$rabbit_pin/bin:$PATH
  fi
  need epmd Erlang
  rabbit_program=$(command -v rabbitmq-server)
  # The wrapper in Debian's and Red Hat's packages switches to a system user.
  if [[ $rabbit_program -ef /usr/sbin/rabbitmq-server && -x /usr/lib/rabbitmq/bin/rabbitmq-server ]]; then
    rabbit_program=/usr/lib/rabbitmq/bin/rabbitmq-server
  fi
}

rabbit_start() {
  echo '[rabbitmq_management,rabbitmq_auth_mechanism_ssl].' >"$dir/enabled_plugins"
  cat >"$dir/rabbitmq.conf" <<END
listeners.tcp.default = 127.0.0.1:$rabbit_port
listeners.ssl.default = 127.0.0.1:$rabbit_tls_port
management.tcp.ip = 127.0.0.1
management.tcp.port = $rabbit_http_port
distribution.listener.interface = 127.0.0.1

ssl_options.cacertfile = $tls/ca.pem
ssl_options.certfile = $tls/server.pem
ssl_options.keyfile = $tls/server.key
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = false
ssl_cert_login_from = common_name
auth_mechanisms.1 = PLAIN
auth_mechanisms.2 = AMQPLAIN
auth_mechanisms.3 = EXTERNAL

log.console = true
log.console.use_colors = off
log.file = false
END

  # Started by the broker, epmd would outlive it under an unknown pid.
  spawn epmd epmd -address 127.0.0.1 -port "$rabbit_epmd_port"
  wait_for 30 epmd -port "$rabbit_epmd_port" -names &>/dev/null ||
    die "epmd does not answer. See $dir/epmd.log"

  # ERL_AFLAGS also reaches the short-lived nodes that the broker starts.
  # RUNNING_UNDER_SYSTEMD makes the start script exec the VM, keeping its pid.
  spawn server \
    ERL_AFLAGS='-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}' \
    ERL_EPMD_ADDRESS=127.0.0.1 \
    ERL_EPMD_PORT="$rabbit_epmd_port" \
    RUNNING_UNDER_SYSTEMD=true \
    RABBITMQ_NODENAME="onceq$instance@localhost" \
    RABBITMQ_DIST_PORT="$rabbit_dist_port" \
    RABBITMQ_CONFIG_FILE="$dir/rabbitmq.conf" \
    RABBITMQ_CONF_ENV_FILE="$dir/rabbitmq-env.conf" \
    RABBITMQ_ADVANCED_CONFIG_FILE="$dir/advanced.config" \
    RABBITMQ_ENABLED_PLUGINS_FILE="$dir/enabled_plugins" \
    RABBITMQ_MNESIA_BASE="$dir/data" \
    RABBITMQ_LOG_BASE="$dir/log" \
    RABBITMQ_SCHEDULER_BIND_TYPE=u \
    RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS='+sbwt none +sbwtdcpu none +sbwtdio none' \
    "$rabbit_program"
}

rabbit_api() { http "http://127.0.0.1:$rabbit_http_port/api/$1" --user guest:guest; }

rabbit_ready() {
  # The protocol header is answered by a connection.start frame.
  rabbit_api health/checks/virtual-hosts &&
    [[ $(exchange "$rabbit_port" 'AMQP\x00\x00\x09\x01' 11) == 010000????????000a000a ]]
}

rabbit_stop() {
  stop server TERM
  stop epmd TERM
}

rabbit_version() {
  [[ $(rabbit_api overview) =~ \"rabbitmq_version\":\"([^\"]+) ]] || true
  echo "RabbitMQ ${BASH_REMATCH[1]:-of unknown version}"
}
