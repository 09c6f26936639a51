//! These tests cover TLS to MySQL.

use testbed::{Certificates, MySql, Pipeline, Tailrace, mysql};

use crate::scene::small_table;

#[track_caller]
fn assert_delivers(pipeline: &Pipeline) {
    assert_eq!(Tailrace::catch_up(pipeline).records().len(), 1);
}

#[track_caller]
fn assert_refused(pipeline: &Pipeline, reason: &str) {
    Tailrace::check(pipeline).failed().said(&["FAIL", reason]);
}

fn with_mode(pipeline: &Pipeline, mode: &str) -> Pipeline {
    pipeline.clone().set("source.tls", "mode", mode)
}

#[test]
fn each_tls_mode_verifies_what_it_promises_and_no_more() {
    let (certificates, strangers) = (
        Certificates::for_host("elsewhere.test"),
        Certificates::for_host("127.0.0.1"),
    );
    let mysql = MySql::start_with_tls(&certificates);
    let (_, pipeline) = small_table(&mysql);
    let trusting = |authority: &Certificates, mode| {
        with_mode(&pipeline, mode).set("source.tls", "ca_file", authority.path("ca.pem"))
    };

    assert_refused(&with_mode(&pipeline, "disabled"), "secure");
    assert_delivers(&pipeline);
    assert_delivers(&with_mode(&pipeline, "required"));
    assert_delivers(&trusting(&certificates, "verify_ca"));
    assert_refused(&trusting(&strangers, "verify_ca"), "certificate");
    assert_refused(&trusting(&certificates, "verify_identity"), "certificate");
}

#[test]
fn a_client_certificate_is_presented_to_a_verified_server() {
    let certificates = Certificates::for_host("127.0.0.1");
    let mysql = MySql::start_with_tls(&certificates);
    mysql.run(&format!("ALTER USER {} REQUIRE X509", mysql::USER));
    let pipeline = with_mode(&small_table(&mysql).1, "verify_identity");
    let pipeline = pipeline.set("source.tls", "ca_file", certificates.path("ca.pem"));

    assert_refused(&pipeline, "denied");
    let pipeline = pipeline.set("source.tls", "cert_file", certificates.path("client.pem"));
    assert_delivers(&pipeline.set("source.tls", "key_file", certificates.path("client.key")));
}

#[test]
fn a_server_without_tls_is_read_only_if_tls_is_not_required() {
    let mysql = MySql::start_with(&["--tls-version="]);
    let (_, pipeline) = small_table(&mysql);
    assert_delivers(&pipeline);
    assert_refused(&with_mode(&pipeline, "required"), "TLS");
}
