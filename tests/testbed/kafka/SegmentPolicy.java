import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Refuses a topic that chooses its segments, as Confluent Cloud and MSK Serverless do. */
public class SegmentPolicy implements CreateTopicPolicy {
    @Override
    public void validate(RequestMetadata request) {
        if (!request.topic().startsWith("__") && request.configs().containsKey("segment.bytes")) {
            throw new PolicyViolationException("segment.bytes cannot be set");
        }
    }

    @Override
    public void configure(Map<String, ?> settings) {}

    @Override
    public void close() {}
}
