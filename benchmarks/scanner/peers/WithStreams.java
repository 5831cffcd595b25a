import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.function.BiConsumer;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.processor.PunctuationType;
import org.apache.kafka.streams.processor.api.Processor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.ProcessorSupplier;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueIterator;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.Stores;

/** The job on Kafka Streams' Processor API. Hosts are kept in an in-memory store, or in a bare HashMap. */
public class WithStreams {
    public static void main(String[] args) throws Exception {
        boolean usesStore = args[0].equals("store");
        JsonNode job = new ObjectMapper().readTree(args[1]);
        ProcessorSupplier<String, byte[], String, String> scanners = () -> new Scanner(job, usesStore);
        Topology topology = new Topology()
            .addSource("in", Serdes.String().deserializer(), Serdes.ByteArray().deserializer(), job.get("source").asText())
            .addProcessor("scan", scanners, "in")
            .addSink("out", job.get("output").asText(), Serdes.String().serializer(), Serdes.String().serializer(), "scan");
        if (usesStore) {
            var store = Stores.keyValueStoreBuilder(Stores.inMemoryKeyValueStore("hosts"), Serdes.String(), Serdes.ByteArray());
            topology.addStateStore(store.withLoggingDisabled().withCachingDisabled(), "scan");
        }
        Properties config = new Properties();
        config.put("application.id", job.get("group").asText());
        config.put("bootstrap.servers", job.get("bootstrap").asText());
        config.put("state.dir", job.get("folder").asText());
        config.put("commit.interval.ms", "1000");
        config.put("enable.metrics.push", "false");
        config.put("consumer.check.crcs", "false"); // as in librdkafka
        config.put("consumer.receive.buffer.bytes", "-1");
        new KafkaStreams(topology, config).start();
    }

    static final class Scanner implements Processor<String, byte[], String, String> {
        private static final int HEARD = 0, ECC = 8, STATE_BYTES = 16;
        private static final byte UNOBSERVED = 0, BAD = 4;
        private static final long CALLED_SILENT = Long.MAX_VALUE;

        private final boolean usesStore;
        private final int gpuCount;
        private final double overheatCelsius;
        private final long silentMs, repeatMs;
        private final Map<String, byte[]> map = new HashMap<>();
        private final Map<String, Long> signalledMs = new HashMap<>();
        private KeyValueStore<String, byte[]> store;
        private ProcessorContext<String, String> context;

        Scanner(JsonNode job, boolean usesStore) {
            this.usesStore = usesStore;
            gpuCount = job.get("gpu_count").asInt();
            overheatCelsius = job.get("overheat_celsius").asDouble();
            silentMs = job.get("silent_ms").asLong();
            repeatMs = job.get("repeat_ms").asLong();
        }

        @Override
        public void init(ProcessorContext<String, String> context) {
            this.context = context;
            if (usesStore) store = context.getStateStore("hosts");
            context.schedule(Duration.ofMillis(silentMs / 2), PunctuationType.STREAM_TIME, this::sweep);
        }

        @Override
        public void process(Record<String, byte[]> record) {
            String host = record.key();
            if (host == null) return; // a tick
            long nowMs = record.timestamp();
            ByteBuffer head = ByteBuffer.wrap(record.value()).order(ByteOrder.LITTLE_ENDIAN);
            double eccErrors = head.getDouble(22);
            byte[] known = usesStore ? store.get(host) : map.get(host);
            ByteBuffer state = ByteBuffer.wrap(known == null ? new byte[STATE_BYTES] : known);
            if (known != null && eccErrors > state.getDouble(ECC)) say(host, "memory_ecc", nowMs);
            if (known == null || !Double.isNaN(eccErrors)) state.putDouble(ECC, eccErrors);
            state.putLong(HEARD, nowMs);
            if (usesStore) store.put(host, state.array());
            else if (known == null) map.put(host, state.array());

            byte cooling = head.get(37);
            if (head.getFloat(30) < gpuCount) sayBad(host, "off_bus", nowMs);
            if (head.get(34) == BAD) sayBad(host, "nvlink", nowMs);
            if (head.get(35) == BAD) sayBad(host, "network", nowMs);
            if (head.get(36) == BAD) sayBad(host, "disk", nowMs);
            if (cooling == BAD || (cooling == UNOBSERVED && head.getFloat(18) >= overheatCelsius)) sayBad(host, "thermal", nowMs);
        }

        private void sweep(long nowMs) {
            List<KeyValue<String, byte[]>> silent = new ArrayList<>();
            BiConsumer<String, byte[]> check = (host, state) -> {
                if (ByteBuffer.wrap(state).getLong(HEARD) <= nowMs - silentMs) silent.add(KeyValue.pair(host, state));
            };
            if (usesStore) {
                try (KeyValueIterator<String, byte[]> all = store.all()) {
                    all.forEachRemaining(each -> check.accept(each.key, each.value));
                }
            } else {
                map.forEach(check);
            }
            for (KeyValue<String, byte[]> each : silent) {
                ByteBuffer state = ByteBuffer.wrap(each.value);
                say(each.key, "silent", state.getLong(HEARD));
                state.putLong(HEARD, CALLED_SILENT);
                if (usesStore) store.put(each.key, each.value);
            }
        }

        private void sayBad(String host, String kind, long nowMs) {
            if (nowMs - signalledMs.getOrDefault(host + " " + kind, 0L) < repeatMs) return;
            signalledMs.put(host + " " + kind, nowMs);
            say(host, kind, nowMs);
        }

        private void say(String host, String kind, long atMs) {
            context.forward(new Record<>(host, host + " " + kind + " " + atMs, atMs));
        }
    }
}
