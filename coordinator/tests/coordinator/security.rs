//! These tests check who gets in at the node's port, and what else it serves.

use std::{path::Path, sync::Arc};

use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tailrace_coordinator::*;
use tailrace_proto::{admin_client::AdminClient, peer_client::PeerClient, *};
use tempfile::TempDir;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};
use tonic::{Code, Request, transport::Channel};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest,
};

use crate::harness::{Cluster, config, eventually, start};

fn make_certs() -> TempDir {
    let folder = TempDir::new().unwrap();
    certs::create(folder.path(), &[], 1).unwrap();
    folder
}

fn security(certs: &Path, role: &str) -> Security {
    let [ca, cert, key] = ["ca.pem".to_owned(), format!("{role}.pem"), format!("{role}.key")].map(|it| certs.join(it));
    let [admin_token, read_token] = ["admin.token", "reader.token"].map(|it| Token::read(&certs.join(it)).ok());
    Security {
        tls: Some(TlsFiles { ca, cert, key }),
        admin_token,
        read_token,
        insecure: false,
    }
}

async fn start_with(security: Security, join: Vec<String>) -> anyhow::Result<(Member, TempDir)> {
    let folder = TempDir::new().unwrap();
    Ok((
        start(MemberConfig {
            security,
            ..config(&folder, "a", join)
        })
        .await?,
        folder,
    ))
}

fn channel(member: &Member, trusted: &Path, identity: Option<Security>) -> Channel {
    let identity = identity.and_then(|security| security.tls);
    let tls = ClientTls::load(
        &trusted.join("ca.pem"),
        identity.as_ref().map(|it| (&*it.cert, &*it.key)),
    )
    .unwrap();
    endpoint(&member.address().to_string(), Some(&tls))
        .unwrap()
        .connect_lazy()
}

/// This function returns the outcomes of a read, a change, and a call that only nodes may make.
async fn outcomes(channel: Channel, token: Option<Token>) -> [Code; 3] {
    fn request<T>(message: T, token: &Option<Token>) -> Request<T> {
        let mut request = Request::new(message);
        if let Some(token) = token {
            request
                .metadata_mut()
                .insert("authorization", token.bearer().parse().unwrap());
        }
        request
    }
    let (mut admin, mut peer) = (AdminClient::new(channel.clone()), PeerClient::new(channel));
    let apply = ApplyRequest {
        definition: "name=p\nshards=1".into(),
        dry_run: false,
    };
    let results = [
        admin.list_nodes(request(ListNodesRequest {}, &token)).await.err(),
        admin.apply(request(apply, &token)).await.err(),
        peer.vote(request(RaftRequest::default(), &token)).await.err(),
    ];
    results.map(|error| error.map_or(Code::Ok, |status| status.code()))
}

async fn http_get(mut stream: impl AsyncRead + AsyncWrite + Unpin, path: &str) -> String {
    stream
        .write_all(format!("GET {path} HTTP/1.1\r\nHost: node\r\nConnection: close\r\n\r\n").as_bytes())
        .await
        .unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    response
}

#[tokio::test]
async fn each_role_may_do_only_its_part_through_any_node() {
    use Code::{Ok, PermissionDenied as Denied, Unauthenticated};
    let (folder, strangers) = (make_certs(), make_certs());
    let certs = folder.path();
    let (leader, _folder) = start_with(security(certs, "node"), Vec::new()).await.unwrap();
    certs::renew(certs, &[], 1).unwrap();
    let (follower, _folder) = start_with(security(certs, "node"), vec![leader.address().to_string()])
        .await
        .unwrap();
    eventually("it joins", async || follower.worker().lease_held().then_some(())).await;

    let by_certificate = async |identity| outcomes(channel(&follower, certs, Some(identity)), None).await;
    assert_eq!(by_certificate(security(certs, "admin")).await, [Ok, Ok, Denied]);
    assert_eq!(by_certificate(security(certs, "reader")).await, [Ok, Denied, Denied]);
    assert!(!by_certificate(security(strangers.path(), "node")).await.contains(&Ok));

    let by_token = async |token| outcomes(channel(&follower, certs, None), token).await;
    assert_eq!(by_token(security(certs, "node").admin_token).await, [Ok, Ok, Denied]);
    assert_eq!(by_token(security(certs, "node").read_token).await, [Ok, Denied, Denied]);
    assert_eq!(
        by_token(security(strangers.path(), "node").admin_token).await,
        [Unauthenticated; 3]
    );
    assert_eq!(by_token(None).await, [Unauthenticated; 3]);

    let plain = endpoint(&follower.address().to_string(), None).unwrap().connect_lazy();
    assert!(!outcomes(plain, None).await.contains(&Ok));
}

#[tokio::test]
async fn a_web_page_in_the_browser_of_the_nodes_user_gives_no_command_and_reads_no_dashboard() {
    for insecure in [false, true] {
        let (member, _folder) = start_with(
            Security {
                insecure,
                ..Security::default()
            },
            Vec::new(),
        )
        .await
        .unwrap();
        let channel = endpoint(&member.address().to_string(), None).unwrap().connect_lazy();
        let mut request = Request::new(ListNodesRequest {});
        request
            .metadata_mut()
            .insert("origin", "https://example.com".parse().unwrap());
        assert_eq!(
            AdminClient::new(channel).list_nodes(request).await.unwrap_err().code(),
            Code::Unauthenticated
        );

        let under_another_name = http_get(TcpStream::connect(member.address()).await.unwrap(), "/").await;
        assert_eq!(under_another_name.starts_with("HTTP/1.1 401"), !insecure);
    }
}

#[tokio::test]
async fn a_probe_needs_only_https() {
    let certs = make_certs();
    let (member, _folder) = start_with(security(certs.path(), "node"), Vec::new()).await.unwrap();
    let mut roots = RootCertStore::empty();
    roots
        .add(CertificateDer::from_pem_file(certs.path().join("ca.pem")).unwrap())
        .unwrap();
    let mut config = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".to_vec()];

    let stream = TcpStream::connect(member.address()).await.unwrap();
    let stream = tokio_rustls::TlsConnector::from(Arc::new(config)).connect("localhost".try_into().unwrap(), stream);
    assert!(
        http_get(stream.await.unwrap(), "/healthz")
            .await
            .starts_with("HTTP/1.1 200")
    );
}

#[tokio::test]
async fn unsafe_or_mismatched_settings_stop_a_node_from_starting() {
    let (certs, strangers) = (make_certs(), make_certs());
    let refusal = async |security| format!("{:#}", start_with(security, Vec::new()).await.err().unwrap());
    let node = security(certs.path(), "node");
    assert!(
        refusal(Security {
            tls: None,
            insecure: true,
            ..node.clone()
        })
        .await
        .contains("without TLS")
    );
    assert!(
        refusal(security(certs.path(), "admin"))
            .await
            .contains("not a node's certificate")
    );
    let tls = node.tls.clone().map(|tls| TlsFiles {
        ca: strangers.path().join("ca.pem"),
        ..tls
    });
    assert!(refusal(Security { tls, ..node }).await.contains("must be signed by"));
    assert!(
        certs::create(certs.path(), &[], 1)
            .unwrap_err()
            .to_string()
            .contains("already")
    );
}

#[tokio::test]
async fn a_raft_message_for_another_node_or_cluster_is_refused() {
    let cluster = Cluster::of("a").await;
    let (node, ours) = (&cluster.nodes[0], cluster.status().await.cluster);
    let id = u64::from_str_radix(&node.id, 16).unwrap();
    let refusal = async |protocol, cluster: &str, target| {
        let caller = Some(Caller {
            protocol,
            cluster: cluster.to_owned(),
            node: id,
            address: node.address.clone(),
        });
        let mut peer = PeerClient::new(endpoint(&node.address, None).unwrap().connect_lazy());
        let request = RaftRequest {
            caller,
            target,
            payload: b"{".to_vec(),
            ..Default::default()
        };
        peer.append_entries(request).await.unwrap_err().message().to_owned()
    };
    assert!(refusal(1, &ours, id + 1).await.contains("not node"));
    assert!(refusal(1, "theirs", id).await.contains("another cluster"));
    assert!(refusal(2, &ours, id).await.contains("upgrade"));
    assert!(refusal(1, &ours, id).await.contains("malformed"));
}

#[tokio::test]
async fn the_port_serves_http_health_and_reflection() {
    let (member, _folder) = start_with(Security::default(), Vec::new()).await.unwrap();
    let channel = endpoint(&member.address().to_string(), None).unwrap().connect_lazy();
    let get = async |path| http_get(TcpStream::connect(member.address()).await.unwrap(), path).await;
    eventually("it is ready", async || {
        get("/readyz").await.starts_with("HTTP/1.1 200").then_some(())
    })
    .await;
    assert!(get("/metrics").await.ends_with("the host's route"));
    assert!(get("/mistyped").await.starts_with("HTTP/1.1 404"));

    let health = async || {
        HealthClient::new(channel.clone())
            .check(HealthCheckRequest::default())
            .await
            .unwrap()
    };
    eventually("it is serving", async || {
        (health().await.get_ref().status() == ServingStatus::Serving).then_some(())
    })
    .await;
    let list = ServerReflectionRequest {
        message_request: Some(MessageRequest::ListServices(String::new())),
        host: String::new(),
    };
    let listed = ServerReflectionClient::new(channel.clone())
        .server_reflection_info(tokio_stream::once(list))
        .await;
    assert!(format!("{:?}", listed.unwrap().into_inner().message().await).contains("tailrace.v1.Admin"));

    member.hand_over().await;
    assert!(get("/readyz").await.starts_with("HTTP/1.1 503") && get("/healthz").await.starts_with("HTTP/1.1 200"));
}
