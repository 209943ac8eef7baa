-- README.md lies one folder above index.ipynb, so its relative links need that folder in front.
local function from_root(target)
  local in_readme = quarto.doc.is_format("gfm") and not target:match("^%a+:") and not target:match("^#")
  return in_readme and "nbs/" .. target:gsub("^%./", "") or target
end

function Link(link)
  link.target = from_root(link.target)
  return link
end

function Image(image)
  image.src = from_root(image.src)
  return image
end
