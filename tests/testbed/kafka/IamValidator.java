import static java.nio.charset.StandardCharsets.UTF_8;

import java.net.URI;
import java.net.URLDecoder;
import java.net.URLEncoder;
import java.security.GeneralSecurityException;
import java.security.MessageDigest;
import java.time.OffsetDateTime;
import java.time.format.DateTimeFormatter;
import java.util.Base64;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.StringJoiner;
import java.util.TreeMap;
import javax.crypto.Mac;
import javax.crypto.spec.SecretKeySpec;
import javax.security.auth.callback.Callback;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerToken;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;

/** Accepts what MSK does: a URL presigned with SigV4. It takes one for only seconds, so that a client must renew. */
public final class IamValidator implements AuthenticateCallbackHandler {
    private static final long LIFETIME_MS = 10_000;
    private String secretKey;

    private record Token(String value, long lifetimeMs, Long startTimeMs, String principalName, Set<String> scope)
            implements OAuthBearerToken {}

    public IamValidator() {}

    @Override
    public void configure(Map<String, ?> settings, String mechanism, List<AppConfigurationEntry> entries) {
        secretKey = (String) entries.get(0).getOptions().get("secretKey");
    }

    @Override
    public void handle(Callback[] callbacks) {
        for (Callback callback : callbacks) {
            if (callback instanceof OAuthBearerValidatorCallback validation) {
                try {
                    validation.token(verify(validation.tokenValue()));
                } catch (GeneralSecurityException refusal) {
                    System.err.println("IAM token refused: " + refusal.getMessage());
                    validation.error("invalid_token", null, null);
                }
            }
        }
    }

    private Token verify(String token) throws GeneralSecurityException {
        URI url = URI.create(new String(Base64.getUrlDecoder().decode(token), UTF_8));
        Map<String, String> query = new TreeMap<>();
        for (String pair : url.getRawQuery().split("&")) {
            String[] parts = pair.split("=", 2);
            query.put(parts[0], URLDecoder.decode(parts[1], UTF_8));
        }
        String signature = query.remove("X-Amz-Signature");
        query.remove("User-Agent");
        StringJoiner sorted = new StringJoiner("&");
        query.forEach((name, value) -> sorted.add(name + "=" + URLEncoder.encode(value, UTF_8)));
        String request = String.join("\n", "GET", "/", sorted.toString(), "host:" + url.getHost(), "", "host", hash(""));

        String[] credential = query.get("X-Amz-Credential").split("/", 2);
        String date = query.get("X-Amz-Date");
        byte[] key = ("AWS4" + secretKey).getBytes(UTF_8);
        for (String part : credential[1].split("/")) {
            key = hmac(key, part);
        }
        byte[] expected = hmac(key, String.join("\n", "AWS4-HMAC-SHA256", date, credential[1], hash(request)));
        long signed = OffsetDateTime.parse(date, DateTimeFormatter.ofPattern("yyyyMMdd'T'HHmmssX")).toEpochSecond() * 1000;
        if (!HexFormat.of().formatHex(expected).equals(signature)) {
            throw new GeneralSecurityException("wrong signature");
        }
        if (!"kafka-cluster:Connect".equals(query.get("Action")) || !credential[1].contains("/kafka-cluster/")) {
            throw new GeneralSecurityException("wrong action");
        }
        if (System.currentTimeMillis() > signed + LIFETIME_MS) {
            throw new GeneralSecurityException("too old");
        }
        return new Token(token, signed + 900_000, signed, credential[0], Set.of());
    }

    private static String hash(String text) throws GeneralSecurityException {
        return HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(text.getBytes(UTF_8)));
    }

    private static byte[] hmac(byte[] key, String text) throws GeneralSecurityException {
        Mac mac = Mac.getInstance("HmacSHA256");
        mac.init(new SecretKeySpec(key, "HmacSHA256"));
        return mac.doFinal(text.getBytes(UTF_8));
    }

    @Override
    public void close() {}
}
