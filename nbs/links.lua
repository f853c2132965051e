-- The manual links to notebooks as they lie in the repository. On the site, nbs/ is the root.
function Link(link)
  link.target = link.target:gsub("^%.%./nbs/", "../")
  return link
end
