// Who owns what the server holds, and how that counts against the owner's limits.
#pragma once

#include <memory>

namespace lossd {

// One for each token in the token file. Tenants share only the heads loaded at start-up.
using Tenant = int;
// The owner of those heads. As an argument to a listing, it means all tenants.
inline constexpr Tenant kEveryone = -1;

// An amount of a tenant's quota, given back when the last copy is dropped. Admission issues them.
using Charge = std::shared_ptr<void>;

}  // namespace lossd
