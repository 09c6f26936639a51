/// A debug build can be told to do without one of these, so that the chaos suite can show that it would see the damage.
#[derive(Clone, Copy)]
pub enum Safeguard {
    Fencing,
    Leases,
}

impl Safeguard {
    /// A safeguard is never off in a release build, or without the feature `chaos`.
    pub fn is_off(self) -> bool {
        let name = match self {
            Self::Fencing => "fencing",
            Self::Leases => "leases",
        };
        cfg!(all(feature = "chaos", debug_assertions))
            && std::env::var_os("TAILRACE_TEST_WITHOUT").is_some_and(|without| without == name)
    }
}
