# shellcheck shell=bash disable=SC2034,SC2154 # Variables are shared with scripts/brokers.
# Apache Kafka: one KRaft node, run from its jars.

kafka_pin=4.4.0
kafka_jars=$programs/kafka-$kafka_pin
kafka_port=$((9092 + port_shift))
kafka_controller_port=$((9093 + port_shift))
kafka_tls_port=$((9094 + port_shift))
ports[kafka]="$kafka_port $kafka_controller_port $kafka_tls_port"

kafka_install() { maven_install "$kafka_jars" "$kafka_pin"; }

kafka_start() {
  local password=onceq-secret security=org.apache.kafka.common.security
  local clients=PLAINTEXT://127.0.0.1:$kafka_port,SASL_SSL://127.0.0.1:$kafka_tls_port
  local java=(java "${java_options[@]}" -cp "$kafka_jars/*"
    -Dorg.slf4j.simpleLogger.defaultLogLevel=warn -Dorg.slf4j.simpleLogger.showDateTime=true)

  cat >"$dir/server.properties" <<END
process.roles=broker,controller
node.id=1
log.dirs=$dir/data
controller.quorum.voters=1@127.0.0.1:$kafka_controller_port
controller.listener.names=CONTROLLER
listeners=$clients,CONTROLLER://127.0.0.1:$kafka_controller_port
advertised.listeners=$clients
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT
inter.broker.listener.name=PLAINTEXT

ssl.keystore.type=PEM
ssl.keystore.location=$tls/server-keystore.pem
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
listener.name.sasl_ssl.plain.sasl.jaas.config=$security.plain.PlainLoginModule required user_onceq="$password";
listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config=$security.scram.ScramLoginModule required;
listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config=$security.scram.ScramLoginModule required;

auto.create.topics.enable=false
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
# With one partition, kafka_ready's single group stands for every group.
offsets.topic.num.partitions=1
offsets.topic.replication.factor=1
transaction.state.log.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
share.coordinator.state.topic.num.partitions=1
share.coordinator.state.topic.replication.factor=1
share.coordinator.state.topic.min.isr=1

# After a crash the broker cannot register until its old session has expired.
broker.session.timeout.ms=4000
broker.heartbeat.interval.ms=500
num.recovery.threads.per.data.dir=4
# The default would take 128 MiB of the heap.
log.cleaner.dedupe.buffer.size=16777216
END

  if [[ ! -e $dir/formatted ]]; then
    rm -rf "$dir/data"
    "${java[@]}" -XX:TieredStopAtLevel=1 kafka.tools.StorageTool format \
      --config "$dir/server.properties" --cluster-id "onceq-test-cluster-${instance}AA" \
      --add-scram "SCRAM-SHA-256=[name=onceq,password=$password]" \
      --add-scram "SCRAM-SHA-512=[name=onceq,password=$password]" \
      &>"$dir/format.log" || die "kafka: could not format its storage. See $dir/format.log"
    touch "$dir/formatted"
  fi
  spawn server "${java[@]}" kafka.Kafka "$dir/server.properties"
}

# Spoken by hand, because a Java client takes seconds to start.
kafka_ready() {
  # Correlation id 1, no client id, group "g".
  local common='\x00\x00\x00\x01\xff\xff\x00\x01g'
  # FindCoordinator v0 makes the broker create the offsets topic.
  local find='\x00\x00\x00\x0d\x00\x0a\x00\x00'$common
  # OffsetFetch v2, for all topics, fails until that topic is loaded.
  local fetch='\x00\x00\x00\x11\x00\x09\x00\x02'$common'\xff\xff\xff\xff'
  # Each answer is read as far as its error code.
  [[ $(exchange "$kafka_port" "$find" 10) == ????????000000010000 ]] &&
    [[ $(exchange "$kafka_port" "$fetch" 14) == ????????00000001000000000000 ]]
}

kafka_stop() { stop server TERM; }

kafka_version() { echo "Kafka $kafka_pin"; }
