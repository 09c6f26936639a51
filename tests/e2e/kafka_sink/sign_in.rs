//! The producer and librdkafka's clients each read `[sink.client]`, so every way to sign in is run from end to end.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use axum::http::{HeaderMap, StatusCode};
use openssl::base64::encode_block;
use openssl::pkcs12::Pkcs12;
use openssl::pkey::PKey;
use openssl::symm::Cipher;
use openssl::x509::X509;
use serde_json::json;
use testbed::kafka::{Listener, PASSWORD, USER};
use testbed::wait::block_on;
use testbed::{Certificates, Kafka, MySql, Pipeline, Reader, Tailrace, machine};

use crate::scene::{briefs, small_table};

type Settings = Vec<(&'static str, String)>;

struct Broker {
    kafka: Kafka,
    certificates: Certificates,
    sasl: String,
    mutual_tls: String,
}

/// Its sessions last two seconds. It takes tokens without a signature, until they expire.
static BROKER: LazyLock<Broker> = LazyLock::new(|| {
    let certificates = Certificates::for_host("127.0.0.1");
    let listeners = [("SASL", "SASL_SSL"), ("MUTUAL", "SSL")].map(|(name, protocol)| Listener {
        name,
        protocol,
        address: machine::free_address(),
    });
    let security = "org.apache.kafka.common.security";
    let settings = format!(
        "sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,OAUTHBEARER
         connections.max.reauth.ms=2000
         listener.name.sasl.plain.sasl.jaas.config={security}.plain.PlainLoginModule required user_{USER}=\"{PASSWORD}\";
         listener.name.sasl.scram-sha-256.sasl.jaas.config={security}.scram.ScramLoginModule required;
         listener.name.sasl.oauthbearer.sasl.jaas.config={security}.oauthbearer.OAuthBearerLoginModule required \
           unsecuredLoginStringClaim_sub=\"broker\";
         listener.name.mutual.ssl.client.auth=required
         ssl.keystore.type=PEM
         ssl.keystore.location={}
         ssl.truststore.type=PEM
         ssl.truststore.location={}\n",
        certificates.path("server.bundle"),
        certificates.path("ca.pem")
    );
    let kafka = Kafka::start_listening(&listeners, &settings);
    let [sasl, mutual_tls] = listeners.map(|listener| listener.address);
    Broker {
        kafka,
        certificates,
        sasl,
        mutual_tls,
    }
});

fn file(name: &str) -> String {
    BROKER.certificates.path(name)
}

fn text_of(name: &str) -> String {
    std::fs::read_to_string(file(name)).unwrap()
}

fn account(mechanism: &str, password: &str) -> Settings {
    let settings = [
        ("sasl.mechanisms", mechanism),
        ("sasl.username", USER),
        ("sasl.password", password),
    ];
    settings.map(|(key, value)| (key, value.to_owned())).into()
}

fn client_files() -> Settings {
    vec![
        ("ssl.certificate.location", file("client.pem")),
        ("ssl.key.location", file("client.key")),
    ]
}

fn reaching(pipeline: Pipeline, brokers: &str, protocol: &str, settings: Settings) -> Pipeline {
    let mut pipeline = pipeline.to(&BROKER.kafka).set("sink", "brokers", brokers);
    if !settings.iter().any(|(key, _)| *key == "ssl.ca.pem") {
        pipeline = pipeline.set("sink.client", "ssl.ca.location", file("ca.pem"));
    }
    let pipeline = pipeline.set("sink.client", "security.protocol", protocol);
    settings.into_iter().fold(pipeline, |pipeline, (key, value)| {
        pipeline.set("sink.client", key, value)
    })
}

/// This function serves unsigned tokens of six seconds to one client, and counts them.
fn token_endpoint() -> (Settings, Arc<AtomicUsize>) {
    let issued = Arc::new(AtomicUsize::new(0));
    let counter = issued.clone();
    let issue = async move |headers: HeaderMap, form: String| {
        let expected = format!("Basic {}", encode_block(format!("{USER}:{PASSWORD}").as_bytes()));
        if headers["authorization"] != expected || form != "grant_type=client_credentials&scope=kafka" {
            return Err(StatusCode::UNAUTHORIZED);
        }
        counter.fetch_add(1, Relaxed);
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
        let parts = [json!({"alg": "none"}), json!({"sub": USER, "iat": now, "exp": now + 7})];
        let url_safe = |text: String| text.replace('+', "-").replace('/', "_").replace('=', "");
        let [header, claims] = parts.map(|part| url_safe(encode_block(part.to_string().as_bytes())));
        Ok(json!({"access_token": format!("{header}.{claims}."), "expires_in": 6}).to_string())
    };
    let url = block_on(async {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/token", listener.local_addr().unwrap());
        let routes = axum::Router::new().route("/token", axum::routing::post(issue));
        tokio::spawn(axum::serve(listener, routes).into_future());
        url
    });
    let settings = [
        ("sasl.mechanism", "OAUTHBEARER"),
        ("sasl.oauthbearer.method", "oidc"),
        ("sasl.oauthbearer.token.endpoint.url", &url),
        ("sasl.oauthbearer.scope", "kafka"),
        ("sasl.oauthbearer.extensions", "logicalCluster=one,identityPoolId=two"),
        ("sasl.oauthbearer.client.id", USER),
        ("sasl.oauthbearer.client.secret", PASSWORD),
    ];
    (settings.map(|(key, value)| (key, value.to_owned())).into(), issued)
}

#[test]
fn each_sasl_mechanism_signs_in_again_and_again_while_records_flow() {
    let (oidc, issued) = token_endpoint();
    let unsecured = vec![
        ("sasl.mechanism", "OAUTHBEARER".into()),
        ("enable.sasl.oauthbearer.unsecure.jwt", "true".into()),
        ("sasl.oauthbearer.config", "principal=someone scope=a,b".into()),
    ];
    let ways = [
        account("PLAIN", PASSWORD),
        account("SCRAM-SHA-256", PASSWORD),
        oidc,
        unsecured,
    ];
    let mut runs = ways.map(|settings| {
        let (session, pipeline) = small_table(MySql::shared());
        let pipeline = reaching(pipeline, &BROKER.sasl, "sasl_ssl", settings);
        let (mut tailrace, mut reader) = (
            Tailrace::run(&pipeline),
            Reader::new(&BROKER.kafka, &[pipeline.topic("t")]),
        );
        reader.take(1);
        let restarts = tailrace.wait_for_metric("tailrace_task_restarts_total", &[], |_| true);
        (session, tailrace, reader, restarts)
    });
    let first_token_is_dead = Instant::now() + Duration::from_secs(9);
    for id in (1..).take_while(|_| Instant::now() < first_token_is_dead) {
        for (session, _, reader, _) in &mut runs {
            session.run(&format!("INSERT INTO t VALUES ({id}, 1)"));
            assert_eq!(reader.take(1)[0].value["after"]["id"], id);
        }
    }
    assert!(issued.load(Relaxed) > 1);
    for (_, tailrace, _, restarts) in &mut runs {
        assert_eq!(tailrace.metric("tailrace_task_restarts_total", &[]), Some(*restarts));
        assert!(!tailrace.process.log().contains(PASSWORD));
    }
}

#[test]
fn a_client_certificate_is_taken_from_files_from_text_and_from_a_keystore() {
    let key = PKey::private_key_from_pem(text_of("client.key").as_bytes()).unwrap();
    let certificate = X509::from_pem(text_of("client.pem").as_bytes()).unwrap();
    let encrypted = key.private_key_to_pem_pkcs8_passphrase(Cipher::aes_256_cbc(), PASSWORD.as_bytes());
    std::fs::write(file("encrypted.key"), encrypted.unwrap()).unwrap();
    let keystore = Pkcs12::builder()
        .pkey(&key)
        .cert(&certificate)
        .build2(PASSWORD)
        .unwrap();
    std::fs::write(file("client.p12"), keystore.to_der().unwrap()).unwrap();
    let ways = [
        client_files(),
        vec![
            ("ssl.certificate.location", file("client.bundle")),
            ("ssl.key.location", file("encrypted.key")),
            ("ssl.key.password", PASSWORD.into()),
        ],
        vec![
            ("ssl.ca.pem", text_of("ca.pem")),
            ("ssl.certificate.pem", text_of("client.pem").replace('\n', "\r\n")),
            ("ssl.key.pem", text_of("client.key")),
        ],
        vec![
            ("ssl.keystore.location", file("client.p12")),
            ("ssl.keystore.password", PASSWORD.into()),
        ],
    ];
    for settings in ways {
        let pipeline = reaching(small_table(MySql::shared()).1, &BROKER.mutual_tls, "SSL", settings);
        Tailrace::catch_up(&pipeline);
        assert_eq!(briefs(&BROKER.kafka, &pipeline.topic("t")), ["r0"]);
    }
}

#[test]
fn check_names_the_cause_of_each_failed_sign_in_and_no_secret() {
    let Broker { sasl, mutual_tls, .. } = &*BROKER;
    let other_host = &mutual_tls.replace("127.0.0.1", "localhost");
    let other_authority = vec![("ssl.ca.location", Certificates::for_host("127.0.0.1").path("ca.pem"))];
    let missing_file = vec![("ssl.key.location", file("nothing.key"))];
    let wrong_secret = [
        token_endpoint().0,
        vec![("sasl.oauthbearer.client.secret", "hush-wrong".into())],
    ]
    .concat();
    let cases: [(_, _, _, &[&str]); 9] = [
        (
            sasl,
            "SASL_SSL",
            account("PLAIN", "hush-wrong"),
            &["Invalid username or password", "sasl.password"],
        ),
        (
            sasl,
            "SASL_SSL",
            account("SCRAM-SHA-256", "hush-wrong"),
            &["invalid credentials", "sasl.password"],
        ),
        (
            sasl,
            "SASL_SSL",
            account("SCRAM-SHA-512", PASSWORD),
            &["and not SCRAM-SHA-512", "sasl.mechanism"],
        ),
        (sasl, "SASL_SSL", wrong_secret, &["gives no token", "401"]),
        (
            sasl,
            "SASL_PLAINTEXT",
            account("PLAIN", PASSWORD),
            &["may be TLS", "security.protocol"],
        ),
        (mutual_tls, "SSL", Vec::new(), &["certificate", "ssl.*"]),
        (mutual_tls, "SSL", other_authority, &["not trusted", "ssl.*"]),
        (other_host, "SSL", client_files(), &["hostname mismatch"]),
        (mutual_tls, "SSL", missing_file, &["ssl.key.location", "No such file"]),
    ];
    // librdkafka's clients take ten seconds to give up, so the checks run side by side.
    let checks = cases.map(|(brokers, protocol, settings, phrases)| {
        let pipeline = reaching(small_table(MySql::shared()).1, brokers, protocol, settings);
        (Tailrace::spawn(&["check", &pipeline.file()]), phrases)
    });
    for (mut check, phrases) in checks {
        let outcome = check.finish().failed().said(phrases);
        assert!(!outcome.to_string().contains("hush-"), "{outcome}");
    }
}

#[test]
fn settings_without_effect_are_named_and_the_others_reach_the_producer() {
    let kafka = Kafka::shared();
    let (mut session, pipeline) = small_table(MySql::shared());
    session.run("ALTER TABLE t ADD body TEXT; UPDATE t SET body = REPEAT('x', 50000)");
    let pipeline =
        (pipeline.to(kafka))
            .set("sink.client", "linger.ms", "5")
            .set("sink.client", "compression.codec", "none");
    let warning = ["have no effect: linger.ms"];
    Tailrace::check(&pipeline).succeeded().said(&warning);
    Tailrace::catch_up(&pipeline).said(&warning);
    assert!(kafka.topic_bytes(&pipeline.topic("t")) > 50_000);

    let unordered = pipeline.set("sink.client", "partitioner", "random");
    Tailrace::check(&unordered)
        .failed()
        .said(&["partitioner must hash the key"]);
}
