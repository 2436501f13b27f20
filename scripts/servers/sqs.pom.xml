<?xml version="1.0" encoding="UTF-8"?>
<!-- Builds nothing: scripts/brokers uses it to fetch the server's jars. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>onceq</groupId>
  <artifactId>sqs</artifactId>
  <version>0</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>org.elasticmq</groupId>
      <artifactId>elasticmq-server_2.13</artifactId>
      <version>${server.version}</version>
    </dependency>
  </dependencies>
</project>
