//! This module has a throwaway authority with a server and a client certificate, as PEM files.

use std::path::PathBuf;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};

use crate::machine;

pub struct Certificates {
    folder: PathBuf,
}

impl Certificates {
    /// This function makes `ca.pem`, and for both `server` and `client`: `.pem`, `.key`, and the two together as
    /// `.bundle`.
    pub fn for_host(host: &str) -> Self {
        let folder = machine::scratch("certificates");
        let params = |name: &str, hosts: Vec<String>| {
            let mut params = CertificateParams::new(hosts).unwrap();
            params.distinguished_name.push(DnType::CommonName, name);
            params
        };
        let mut authority = params(&machine::unique("testbed authority "), vec![]);
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority_key = KeyPair::generate().unwrap();
        machine::write(
            &folder.join("ca.pem"),
            authority.self_signed(&authority_key).unwrap().pem(),
        );
        let issuer = Issuer::new(authority, authority_key);
        for name in ["server", "client"] {
            let key = KeyPair::generate().unwrap();
            let certificate = params(name, vec![host.into()]).signed_by(&key, &issuer).unwrap().pem();
            machine::write(&folder.join(format!("{name}.pem")), &certificate);
            machine::write(&folder.join(format!("{name}.key")), key.serialize_pem());
            machine::write(
                &folder.join(format!("{name}.bundle")),
                key.serialize_pem() + &certificate,
            );
        }
        Self { folder }
    }

    pub fn path(&self, file: &str) -> String {
        self.folder.join(file).display().to_string()
    }
}
