//! This module has what tests take from the machine: installed services, scratch folders, ports, names and seeds.

use std::env;
use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use rand::SeedableRng;
use rand::rngs::StdRng;
use tokio::net::TcpSocket;

/// This function returns the folder of a service that `install.py` has installed.
pub fn service(name: &str) -> PathBuf {
    let home = || env::home_dir().expect("a home folder").join(".cache/tailrace");
    let folder = env::var_os("TAILRACE_CACHE")
        .map_or_else(home, PathBuf::from)
        .join("services")
        .join(name);
    assert!(
        folder.join(".installed").exists(),
        "{name} is not installed; `./dev install {name}` installs it"
    );
    folder
}

/// These are dummy keys, and no looking for real ones.
pub const AWS_ENVIRONMENT: [(&str, &str); 5] = [
    ("AWS_ACCESS_KEY_ID", crate::kafka::AWS_KEY_ID),
    ("AWS_SECRET_ACCESS_KEY", crate::kafka::AWS_SECRET),
    ("AWS_REGION", "us-east-1"),
    ("AWS_EC2_METADATA_DISABLED", "true"),
    ("NO_PROXY", "*"),
];

/// A JVM with a service's jars on its class path.
pub(crate) fn java(jars: &str, tuning: Jvm) -> Command {
    let mut command = Command::new(service("java").join("bin/java"));
    match tuning {
        Jvm::QuickStart => command.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx1g"]),
        Jvm::FullSpeed => command.arg("-Xmx2g"),
    };
    command
        .args(["-XX:-UsePerfData", "-Djava.net.preferIPv4Stack=true", "-cp"])
        .arg(service(jars).join("lib/*"));
    command
}

#[derive(Clone, Copy)]
pub enum Jvm {
    /// Tests spend little on compiling.
    QuickStart,
    /// Benchmarks run their servers as in production.
    FullSpeed,
}

/// This function adds to `stem` a number that no other caller in this process gets. The result can name a database, a
/// pipeline or a file.
pub fn unique(stem: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    format!("{stem}{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// This function returns a new empty folder, removed when this process ends, however it ends.
pub fn scratch(stem: &str) -> PathBuf {
    static ROOT: LazyLock<(PathBuf, Child)> = LazyLock::new(|| {
        let root = tempfile::Builder::new()
            .prefix("tailrace-testbed-")
            .tempdir()
            .expect("a temporary folder")
            .keep();
        // `read` returns when the pipe closes with this process; the pause lets the servers die first.
        let sweeper = Command::new("sh")
            .args(["-c", r#"read -r _; sleep 1; rm -rf "$0""#])
            .arg(&root)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        (root, sweeper.expect("sh starts"))
    });
    let folder = ROOT.0.join(unique(stem));
    std::fs::create_dir(&folder).expect("a scratch folder");
    folder
}

/// This function replaces a file in one step, so that a watcher never sees half of it.
pub fn write(path: &Path, content: impl AsRef<[u8]>) {
    let draft = path.with_extension("draft");
    std::fs::write(&draft, content)
        .and_then(|()| std::fs::rename(&draft, path))
        .expect("a scratch file is writable");
}

/// This function returns a loopback port that stays ours while its server restarts.
///
/// It lies below the range that the kernel hands to clients, and an abstract socket of its name, held until this
/// process ends, keeps other testbeds off it.
pub fn free_port() -> u16 {
    for _ in 0..1000 {
        let port = rand::random_range(20_000..32_000);
        let name = SocketAddr::from_abstract_name(format!("tailrace-testbed-{port}")).unwrap();
        if let Ok(claim) = UnixListener::bind_addr(&name)
            && TcpListener::bind(("127.0.0.1", port)).is_ok()
        {
            std::mem::forget(claim);
            return port;
        }
    }
    panic!("no free port on loopback");
}

pub fn free_address() -> String {
    format!("127.0.0.1:{}", free_port())
}

/// This function returns an address that refuses connections: this process binds it and never listens.
pub fn dead_address() -> String {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    std::mem::forget(socket);
    address
}

/// This function returns a generator whose seed is printed, and is taken from `TAILRACE_SEED` if that is set.
pub fn seeded() -> StdRng {
    eprintln!("{}", seed_setting());
    StdRng::seed_from_u64(*SEED)
}

/// This function returns what repeats this run's random choices.
pub fn seed_setting() -> String {
    format!("TAILRACE_SEED={}", *SEED)
}

static SEED: LazyLock<u64> = LazyLock::new(|| match env::var("TAILRACE_SEED") {
    Ok(seed) => seed.parse().expect("TAILRACE_SEED is a number"),
    Err(_) => rand::random::<u32>().into(),
});
