//! The node's one port serves gRPC, and plain HTTP routes beside it.

pub mod access;
mod admin;
mod audit;
mod check;
mod coordinator;
mod failures;
mod inspection;
mod loopback;
mod peer;
mod positions;
mod purge;
mod tail;
mod tls;
mod verify;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
use axum::{
    Router,
    extract::Request,
    http::StatusCode,
    middleware::{Next, from_fn, from_fn_with_state},
    response::IntoResponse,
    routing::get,
};
use futures_util::{FutureExt, future::BoxFuture};
use tailrace_proto::{
    admin_server::AdminServer, coordinator_server::CoordinatorServer, inspection_server::InspectionServer,
    peer_server::PeerServer,
};
use tailrace_supervision::contained;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tonic::{
    service::{Routes, interceptor::InterceptedService},
    transport::{Server, server::TcpIncoming},
};
use tonic_health::{ServingStatus, server::HealthReporter};

use crate::{
    MAX_DEFINITION_BYTES, Security, Worker, dashboard,
    leader::LeaderWatcher,
    raft,
    security::Role,
    supervisor::{Job, Supervisor},
    wire::MAX_NODE_MESSAGE_BYTES,
    worker::Lease,
};

/// A node is ready to run tasks if it holds a lease and is not shutting down.
#[derive(Clone)]
pub(crate) struct Readiness {
    pub lease: Arc<Lease>,
    pub leaving: Arc<AtomicBool>,
}

impl Readiness {
    fn check(&self) -> Result<(), &'static str> {
        if self.leaving.load(Ordering::Relaxed) {
            return Err("shutting down\n");
        }
        if !self.lease.is_held() {
            return Err("no lease: the node has not joined, or the cluster has no leader\n");
        }
        Ok(())
    }

    async fn mirror_to(self, health: HealthReporter) {
        let mut shown = None;
        loop {
            let status = if self.check().is_ok() {
                ServingStatus::Serving
            } else {
                ServingStatus::NotServing
            };
            if shown.replace(status) != Some(status) {
                health.set_service_status("", status).await;
                health
                    .set_service_status(tailrace_proto::admin_server::SERVICE_NAME, status)
                    .await;
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}

/// The port is opened before the node calls any other, so that a node with wrong settings never joins.
pub(crate) struct Port {
    listener: TcpListener,
    security: Security,
    acceptor: Option<TlsAcceptor>,
}

impl Port {
    pub fn new(listener: TcpListener, security: Security) -> Result<Self> {
        let acceptor = security.tls.as_ref().map(tls::acceptor).transpose()?;
        Ok(Self {
            listener,
            security,
            acceptor,
        })
    }

    /// This method returns the future that serves.
    pub fn serve(
        self,
        watcher: LeaderWatcher,
        worker: Worker,
        readiness: Readiness,
        host_routes: Router,
    ) -> Result<BoxFuture<'static, Result<(), tonic::transport::Error>>> {
        let Self {
            listener,
            security,
            acceptor,
        } = self;
        let authenticates_by_user = security.authenticates_by_user();
        let host_routes = host_routes.layer(from_fn_with_state(
            (security.clone(), watcher.clone()),
            access::identify,
        ));
        let http = http_routes(&watcher, readiness.clone(), host_routes);
        let http = http.merge(dashboard::routes(watcher.clone(), worker, security.clone()));
        let supervisor = watcher.context.supervisor.clone();
        let grpc = with_health_and_reflection(own_services(watcher, security), readiness, &supervisor)?;
        // gRPC's fallback would answer any mistyped URL with 200.
        let router = grpc.into_axum_router().fallback(StatusCode::NOT_FOUND).merge(http);
        let routes = Routes::from(router.layer(from_fn(failures::answer_readably)));

        let server = Server::builder()
            .accept_http1(true)
            .max_concurrent_streams(4096)
            .http2_keepalive_interval(Some(Duration::from_secs(10)))
            // Raft abandons each call that takes longer than a heartbeat, which a thawed node finds all at once.
            .http2_max_pending_accept_reset_streams(Some(1024))
            .add_routes(routes);
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        Ok(match acceptor {
            Some(acceptor) => server.serve_with_incoming(tls::handshakes(incoming, acceptor)).boxed(),
            None if authenticates_by_user => server.serve_with_incoming(loopback::identify(incoming)).boxed(),
            None => server.serve_with_incoming(incoming).boxed(),
        })
    }
}

pub(crate) fn own_services(watcher: LeaderWatcher, security: Security) -> Routes {
    // Interceptors see only headers, so a stranger is refused before any of its body is read.
    let guard = |least: Role| {
        let security = security.clone();
        move |mut request: tonic::Request<()>| {
            let role = security.authenticate(&request)?;
            role.require(least)?;
            request.extensions_mut().insert(role);
            if least < Role::Node {
                let principal = security.principal(&request, "admin");
                request.extensions_mut().insert(principal);
            }
            Ok(request)
        }
    };
    let admin = AdminServer::new(watcher.clone()).max_decoding_message_size(MAX_DEFINITION_BYTES + (64 << 10));
    let coordinator = CoordinatorServer::new(watcher.clone()).max_decoding_message_size(MAX_NODE_MESSAGE_BYTES);
    let inspection = InspectionServer::new(watcher.clone());
    let peer = PeerServer::new(watcher).max_decoding_message_size(MAX_NODE_MESSAGE_BYTES);
    Routes::new(InterceptedService::new(admin, guard(Role::Reader)))
        .add_service(InterceptedService::new(coordinator, guard(Role::Node)))
        .add_service(InterceptedService::new(inspection, guard(Role::Node)))
        .add_service(InterceptedService::new(peer, guard(Role::Node)))
}

fn with_health_and_reflection(routes: Routes, readiness: Readiness, supervisor: &Supervisor) -> Result<Routes> {
    let (reporter, health) = tonic_health::server::health_reporter();
    supervisor.start(Job::HealthService, readiness.mirror_to(reporter));
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(tailrace_proto::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Ok(routes
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?))
}

fn http_routes(watcher: &LeaderWatcher, readiness: Readiness, host_routes: Router) -> Router {
    let raft = watcher.context.raft.clone();
    let healthz = async move || match raft::metrics(&raft).running_state {
        Ok(()) => (StatusCode::OK, "ok\n"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "Raft has stopped; see the log\n"),
    };
    let readyz = async move || match readiness.check() {
        Ok(()) => (StatusCode::OK, "ok\n"),
        Err(cause) => (StatusCode::SERVICE_UNAVAILABLE, cause),
    };
    // Rendering thousands of tasks' metrics must not take a thread from the leases.
    let runtime = watcher.context.host_runtime.clone();
    let on_host_runtime = from_fn(move |request: Request, next: Next| {
        let response = runtime.spawn(contained(next.run(request)));
        async {
            response
                .await
                .unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
        }
    });
    host_routes
        .layer(on_host_runtime)
        .route("/healthz", get(healthz))
        .route("/readyz", get(readyz))
}
