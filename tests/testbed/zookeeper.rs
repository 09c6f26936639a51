//! This module starts a ZooKeeper server.

use std::net::TcpStream;
use std::path::{Path, PathBuf};

use zookeeper_client::{Acls, Client, CreateMode, Error};

use crate::machine::{self, Jvm};
use crate::process::Process;
use crate::wait::{self, block_on};

pub struct ZooKeeper {
    process: Process,
    folder: PathBuf,
    address: String,
}

impl ZooKeeper {
    pub fn start() -> Self {
        let (folder, port) = (machine::scratch("zookeeper"), machine::free_port());
        let settings = format!(
            "dataDir={}/data\nclientPortAddress=127.0.0.1\nclientPort={port}\nadmin.enableServer=false\nforceSync=no\n",
            folder.display()
        );
        machine::write(&folder.join("zoo.cfg"), settings);
        let mut server = Self {
            process: launch(&folder),
            folder,
            address: format!("127.0.0.1:{port}"),
        };
        server.wait_until_ready();
        server
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn kill(&mut self) {
        self.process.kill();
    }

    pub fn start_again(&mut self) {
        self.process = launch(&self.folder);
        self.wait_until_ready();
    }

    /// This method sets a node's data, creating it and its parents as needed.
    pub fn put(&self, path: &str, data: &str) {
        let (client, options) = (self.client(), CreateMode::Persistent.with_acls(Acls::anyone_all()));
        block_on(async {
            client
                .mkdir(path.rsplit_once('/').expect("an absolute path").0, &options)
                .await
                .unwrap();
            match client.create(path, data.as_bytes(), &options).await {
                Err(Error::NodeExists) => drop(client.set_data(path, data.as_bytes(), None).await.unwrap()),
                created => drop(created.unwrap()),
            }
        });
    }

    pub fn delete(&self, path: &str) {
        let client = self.client();
        block_on(async { client.delete(path, None).await }).unwrap();
    }

    fn client(&self) -> Client {
        wait::eventually("ZooKeeper gives a session", || {
            block_on(Client::connect(&self.address)).map_err(|error| error.to_string())
        })
    }

    fn wait_until_ready(&mut self) {
        wait::until("ZooKeeper listens", || {
            self.process.assert_running();
            TcpStream::connect(&self.address).is_ok()
        });
        self.client();
    }
}

fn launch(folder: &Path) -> Process {
    let mut command = machine::java("zookeeper", Jvm::QuickStart);
    command
        .arg("org.apache.zookeeper.server.ZooKeeperServerMain")
        .arg(folder.join("zoo.cfg"));
    Process::spawn("ZooKeeper", command, &folder.join("log"))
}
