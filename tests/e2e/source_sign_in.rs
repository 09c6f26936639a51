//! The binlog's connection signs in without the driver.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use testbed::{MySql, Tailrace};

use crate::scene::{brief, small_table};
use crate::source_faults::account;

/// This type holds what passed over one connection, in both directions.
type Traffic = Arc<Mutex<Vec<u8>>>;

fn relay(mut from: TcpStream, mut to: TcpStream, traffic: Traffic) {
    let mut buffer = [0; 4096];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        traffic.lock().unwrap().extend(&buffer[..count]);
        if to.write_all(&buffer[..count]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Both);
}

/// The driver's sign-in fills the server's cache of passwords, so this proxy empties it before each connection.
fn proxy_with_cold_cache(mysql: &'static MySql) -> (String, Arc<Mutex<Vec<Traffic>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, connections) = (
        listener.local_addr().unwrap().to_string(),
        Arc::<Mutex<Vec<Traffic>>>::default(),
    );
    let seen = connections.clone();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            mysql.run("FLUSH LOCAL PRIVILEGES");
            let (server, traffic) = (TcpStream::connect(mysql.address()).unwrap(), Traffic::default());
            seen.lock().unwrap().push(traffic.clone());
            for (from, to) in [(&client, &server), (&server, &client)] {
                let (from, to, traffic) = (from.try_clone().unwrap(), to.try_clone().unwrap(), traffic.clone());
                thread::spawn(move || relay(from, to, traffic));
            }
        }
    });
    (address, connections)
}

#[test]
fn without_tls_and_with_a_cold_cache_the_password_is_encrypted_with_the_servers_key() {
    let mysql = MySql::shared();
    let (mut session, pipeline) = small_table(mysql);
    let user = account(&mut session, "GRANT SELECT ON *.* TO #");
    let (address, connections) = proxy_with_cold_cache(mysql);
    let pipeline = pipeline
        .shard("s1", &[address])
        .set("source", "user", &*user)
        .set("source.tls", "mode", "disabled");
    assert_eq!(
        Vec::from_iter(Tailrace::catch_up(&pipeline).records().iter().map(brief)),
        ["r0"]
    );

    let text = |traffic: &Traffic| String::from_utf8_lossy(&traffic.lock().unwrap()).into_owned();
    let connections: Vec<_> = connections.lock().unwrap().iter().map(text).collect();
    let binlog = connections
        .iter()
        .find(|it| it.contains("@source_heartbeat_period"))
        .expect("the binlog was read");
    let (sign_in, _) = binlog.split_once("@source_heartbeat_period").unwrap();
    assert!(sign_in.contains("BEGIN PUBLIC KEY") && !sign_in.contains(testbed::mysql::PASSWORD));
}
