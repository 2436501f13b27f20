# shellcheck shell=bash disable=SC2034,SC2154 # Variables are shared with scripts/brokers.
# ElasticMQ, standing in for SQS. It keeps queues in memory only.

sqs_pin=1.7.1
sqs_jars=$programs/sqs-$sqs_pin
sqs_port=$((9324 + port_shift))
ports[sqs]=$sqs_port

sqs_install() { maven_install "$sqs_jars" "$sqs_pin"; }

sqs_start() {
  cat >"$dir/elasticmq.conf" <<END
include classpath("application.conf")

node-address { host = "127.0.0.1", port = $sqs_port }
rest-sqs { bind-hostname = "127.0.0.1", bind-port = $sqs_port, sqs-limits = strict }
rest-stats.enabled = false
aws.region = us-east-1

pekko.loglevel = WARNING
# The default leaves a 20 s long poll only one second to spare.
pekko.http.server.request-timeout = 30 s
END
  spawn server java "${java_options[@]}" -cp "$sqs_jars/*" \
    -Dconfig.file="$dir/elasticmq.conf" -Dlogback.configurationFile="$servers/sqs.logback.xml" \
    org.elasticmq.server.Main
}

sqs_ready() {
  [[ $(http "http://127.0.0.1:$sqs_port/" --data 'Action=ListQueues&QueueNamePrefix=ready') == *ListQueuesResponse* ]]
}

sqs_stop() { stop server TERM; }

sqs_version() { echo "ElasticMQ $sqs_pin"; }
